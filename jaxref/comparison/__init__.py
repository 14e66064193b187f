"""`compare`: how far two models lie apart, in their predictions or in their weights."""
