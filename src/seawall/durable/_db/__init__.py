"""The store's database: its tables and migrations, its connections, and the SQL that differs between databases."""
