"""The generation phase: reserve room, pull the KV, have it confirmed, then decode."""
