package engine

// Twin returns the same plan, yet to be loaded, or nil if a run depends on more than its parameters.
func (c *Compiled) Twin() *Compiled {
	if len(c.own) > 0 || c.ranks != nil {
		return nil
	}
	return &Compiled{Result: c.Result, Source: c.Source, Plan: c.Plan, Fallible: c.Fallible, settings: c.settings}
}
