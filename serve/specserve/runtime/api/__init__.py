"""What the client and the server share: errors, options, results, the wire format and the manifest."""
