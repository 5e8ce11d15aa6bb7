"""The real router and workers on a simulated clock. The planner adds step costs to it, and the tests add faults."""
