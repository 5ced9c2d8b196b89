"""The code that users name in their settings: importing it, and telling whether it has changed."""
