"""`keyturn audit isolation`: seven tenants, and whether any answer owes something to another."""
