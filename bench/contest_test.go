package main

import (
	"errors"
	"strings"
	"testing"
)

func TestContendersTakeTurnsAndRatiosPairTheirRounds(t *testing.T) {
	var log strings.Builder
	scripted := func(name string, times ...float64) *contender {
		c := &contender{}
		c.round = func() (float64, error) {
			if log.WriteString(name); len(c.Rounds) == len(times) {
				return 0, errors.New("worn out")
			}
			return times[len(c.Rounds)], nil
		}
		c.release = func() error { _, err := log.WriteString(strings.ToUpper(name)); return err }
		return c
	}
	a, b, c := scripted("a", 1, 2, 4), scripted("b", 8, 3, 5), scripted("c", 1)
	race(a, b, c)
	if got, want := log.String(), "abcabcCabAB"; got != want {
		t.Errorf("the rounds and releases are %s, want %s", got, want)
	}
	if ratio := speedUp(a.measurement, b.measurement); a.Micros != 2 || b.Micros != 5 || ratio != 1.5 || c.Micros != 0 || c.Failure != "worn out" {
		t.Errorf("got %+v, %+v and %+v, with a ratio of %g", a.measurement, b.measurement, c.measurement, ratio)
	}
}
