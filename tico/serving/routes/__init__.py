"""The routes of the API. A module has the bodies that it takes and the answers that it gives."""
