"""Adapters for training stacks such as DDP, FSDP and DeepSpeed, which no other package names."""
