"""The cache: build a checkpoint into a store once, and restore it as a local image."""
