"""Deep Q-networks (Mnih et al., 2015): double, dueling and with n-step targets."""
