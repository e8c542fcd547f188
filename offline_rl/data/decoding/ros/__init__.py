"""ROS bags: their files, the types and fields of their messages, and one clock for topics at different rates."""
