"""The host agent, which starts, watches and reaps the ranks of one machine."""
