"""Splits an assistant's answer into reasoning, content and tool calls, as it arrives."""
