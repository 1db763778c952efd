"""Small models, each with the inputs that one engine of it must handle."""
