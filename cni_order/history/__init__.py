"""What happened on this node: the lines for syslog, the counters, and who had a record that is gone."""
