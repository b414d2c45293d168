"""The tools. Each is declared once, as a dataclass; the command and the nodes are made from these declarations."""
