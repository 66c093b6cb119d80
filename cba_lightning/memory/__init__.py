"""Replay buffers and the policies that fill them."""
