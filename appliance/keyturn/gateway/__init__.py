"""The HTTPS front: tokens and allow-lists. It relays sealed keys, and cannot open them."""
