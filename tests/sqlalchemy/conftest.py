from tests.sql.conftest import database_url, rig

__all__ = ["database_url", "rig"]
