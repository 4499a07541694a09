"""Dense and sparse tables, and the rules that update them."""
