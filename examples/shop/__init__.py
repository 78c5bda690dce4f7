"""A checkout that calls billing, inventory, mail and recommendations, and keeps its books whatever they do."""
