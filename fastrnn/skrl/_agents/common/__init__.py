"""What on-policy and off-policy agents share."""
