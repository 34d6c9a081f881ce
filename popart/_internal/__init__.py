"""PopART's C++ IR. Programs can import it, and learn what to use instead when they touch it."""
