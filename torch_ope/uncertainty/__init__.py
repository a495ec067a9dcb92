"""How far to trust an estimate: its interval, its verdict, and decisions between policies."""
