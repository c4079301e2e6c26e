"""Incidents: investigating a fault, and then describing it, saving it and responding to it."""
