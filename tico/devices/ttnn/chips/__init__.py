"""The real ttnn: on a card, on its mock chip and on the simulator. Nothing else imports ttnn."""
