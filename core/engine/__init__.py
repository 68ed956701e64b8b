"""From a request to its tokens and their text."""
