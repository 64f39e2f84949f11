package engine

import (
	"errors"

	"github.com/fusegraph/fusegraph/internal/target"
	"github.com/fusegraph/fusegraph/internal/target/gpu"
)

// Planning leaves the device alone, since many plans never run. So what only the device can
// tell is learnt while a plan loads. The target remembers it, and a new plan is made:
// the old one stays as it is, since a report may hold it.

// tune times the candidates of the plan's steps, if tuning is on, and selects the fastest.
func (c *Compiled) tune() error {
	card, ok := c.settings.Device.(gpu.Device)
	if !ok {
		return nil
	}
	if tuned, err := card.Tune(c.Plan, c.settings.Tuning); err != nil || !tuned {
		return err
	}
	return errors.Join(ForgetPlans(), c.plan()) // they may hold choices that are no longer the best
}

// build makes the executable. A device notes all its refusals in one attempt, so a second is enough.
func (c *Compiled) build() error {
	if c.executable = c.reclaim(); c.executable != nil {
		return nil
	}
	err := c.buildOnce()
	if !errors.Is(err, target.ErrRefused) {
		return err
	}
	if err := c.plan(); err != nil {
		return err
	}
	return c.buildOnce()
}

func (c *Compiled) buildOnce() (err error) {
	if c.ranks == nil {
		c.executable, err = c.settings.Device.Compile(c.Plan)
	} else {
		c.executable, err = c.settings.World.Load(c.ranks)
	}
	return err
}
