package provision

// Invite is Bootstrap without the servers, so the tokens in its join files are good for nothing.
func Invite(req Request) error {
	c, err := openCluster(root(req.Root))
	if err != nil {
		return err
	}
	defer c.close()
	invited, err := c.admit(req)
	if err != nil {
		return err
	}
	for _, name := range invited {
		c.Machines[name].Tokens.Vault = "unused"
	}
	if err := c.save(); err != nil {
		return err
	}
	_, err = (&bootstrap{cluster: c}).writeFiles(invited, req.Out)
	return err
}

var EnvFile = envFile
