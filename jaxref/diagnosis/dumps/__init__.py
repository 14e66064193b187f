"""What an engine computed: read from any form, and checked against the model's shapes."""
