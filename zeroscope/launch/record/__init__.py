"""Recording a rank that another launcher started."""
