"""Which tokens each step computes, and in which pages. Touches no tensor."""
