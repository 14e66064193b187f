"""From files to text, from text to tokens, and from tokens to windows."""
