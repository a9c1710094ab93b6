"""The mixins, and how agents call a model of any kind."""
