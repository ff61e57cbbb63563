"""Making the host as the records of live attachments say. CHECK and the commands share this."""
