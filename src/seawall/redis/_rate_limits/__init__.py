"""Rate limits that several machines share, counted on Redis by one Lua script."""
