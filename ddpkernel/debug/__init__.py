"""Debugging: one debug adapter in front of all ranks, prompts, stacks and gdb."""
