"""`-cn fit`: the fastest settings that fit a memory budget."""
