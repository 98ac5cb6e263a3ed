"""The estimators as scikit-learn's users meet them."""
