"""The ways in. All are thin."""
