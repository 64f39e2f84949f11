package cpu

import (
	"time"

	"github.com/fusegraph/fusegraph/internal/base/philox"
	"github.com/fusegraph/fusegraph/internal/cpu/internal/work"
	"github.com/fusegraph/fusegraph/internal/target"
)

func (e *executable) Profile(args []target.Arg, random philox.State) ([]time.Duration, error) {
	steps, laps := e.steps, make([]time.Duration, len(e.steps))
	defer func() { e.steps = steps }()
	e.steps = make(work.Steps, len(steps))
	for i, s := range steps {
		e.steps[i] = timedStep{s, &laps[i]}
	}
	if err := e.Run(args, random); err != nil {
		return nil, err
	}
	return laps, nil
}

type timedStep struct {
	step work.Step
	took *time.Duration
}

func (s timedStep) Run(t *work.Team) error {
	start := time.Now()
	err := s.step.Run(t)
	*s.took = time.Since(start)
	return err
}
