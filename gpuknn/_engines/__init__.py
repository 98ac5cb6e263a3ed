"""A package for each subject. One uses another only through its ``__init__``."""
