"""The built-in plugins. Each subfolder is an entry point, registered as an outsider's is."""
