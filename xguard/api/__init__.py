"""The public calls. Each is a short sequence of steps, whose work is done in other packages."""
