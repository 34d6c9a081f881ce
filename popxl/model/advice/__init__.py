"""What to change in a program. Each piece of advice is priced first, and is given only if it gains enough."""
