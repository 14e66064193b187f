"""What the checks found, as attributes, as JSON, as text and as a page."""
