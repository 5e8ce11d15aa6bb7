"""`baton plan`: step costs, the real router and scheduler on a simulated clock, and the search for a layout."""
