"""Notices that a job has stopped moving, and says where each rank stands and why."""
