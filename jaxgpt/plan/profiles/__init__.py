"""What the planner knows of the hardware and the model: from data sheets, measurements or the compiler."""
