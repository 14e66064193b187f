"""Every value of a model has a name, its site. Hooks see it there, and may put another in its place."""
