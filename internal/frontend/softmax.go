package frontend

import (
	"fmt"
	"slices"
	"strings"

	G "gorgonia.org/gorgonia"

	"github.com/fusegraph/fusegraph/graph"
)

// Gorgonia's Log, which the gradient of Pow calls too, turns a SoftMax into a
// log-softmax in place, for all of its users. And it makes one node of a SoftMax
// and a LogSoftMax. This file finds the uses that want the probabilities.

// repairSoftmaxes gives probabilities to the uses of log-softmax nodes that are known to have been given a SoftMax.
func (h *history) repairSoftmaxes(repairs map[use]graph.Op, runs func(*G.Node) bool) error {
	for _, n := range h.nodes {
		if kindOf(n) != "softmaxOp" || !runs(n) {
			continue
		}
		isLog, others := attrsOf(n.Op()).bool("isLog"), h.uses[n]
		if isLog {
			lastPlain := h.lastPlain(n)
			others = nil
			for _, u := range h.uses[n] {
				if u.user.ID() <= lastPlain || h.isComplement(u.user) {
					repairs[u] = graph.Exp
				} else {
					others = append(others, u)
				}
			}
		}
		var fault string
		changed := len(others) < len(h.uses[n])
		switch {
		case isLog && slices.ContainsFunc(others, h.isDifferentiatedBase):
			fault = "Grad turns a SoftMax under Pow into a log-softmax, so either may have been meant; " +
				"write the power with Square or HadamardProd, or use nn.LogSoftMax"
		case changed && len(others) > 1, isLog && mixesBoth(others):
			fault = "Log turns a SoftMax into a log-softmax for all of its users, and some of them seem to want probabilities; " +
				"take the logarithm with nn.LogSoftMax of the same operand"
		case !changed && h.repeated(n) && (isLog || len(h.users(n)) < h.calls(n) || slices.ContainsFunc(others, h.suitsLog)):
			fault = fmt.Sprintf("Gorgonia has made this one node of %d calls of SoftMax or LogSoftMax; "+
				"call SoftMax once and reuse its node, and use nn.LogSoftMax for the logarithm", h.calls(n))
		default:
			continue
		}
		return fmt.Errorf("node %q, of %q, used by %q: %s", Name(n), Name(operands(n)[0]), names(h.users(n)), fault)
	}
	return nil
}

// lastPlain returns the ID of the last node that was made while the log-softmax n is known to have been a SoftMax, or -1.
func (h *history) lastPlain(n *G.Node) int64 {
	last := int64(-1)
	plain := fmt.Sprintf("read Softmax{%d, false}", attrsOf(n.Op()).int("axis"))
	for _, u := range h.uses[n] {
		// A Read is named after its operand as it was then.
		if kindOf(u.user) == "readOp" && strings.HasPrefix(*nodeName.of(u.user), plain) {
			last = u.user.ID()
		}
		// Log(a ⊙ n) gives Log(a) + n, and leaves the product behind.
		if isBinary(u.user, "+") && slices.ContainsFunc(h.uses[n], func(p use) bool {
			if p.operand != u.operand || p.user.ID() > u.user.ID() || !isBinary(p.user, "⊙") {
				return false
			}
			factor, term := operands(p.user)[1-p.operand], operands(u.user)[1-u.operand]
			return isUnary(term, "ln") && operands(term)[0] == factor || term == factor && kindOf(term) == "softmaxOp"
		}) && last < u.user.ID() && !h.readAsLog(n, u.user) {
			return u.user.ID() - 1
		}
	}
	return last
}

// readAsLog reports whether a Read shows that n was a log-softmax before another node was made.
func (h *history) readAsLog(n, before *G.Node) bool {
	return slices.ContainsFunc(h.uses[n], func(u use) bool {
		return kindOf(u.user) == "readOp" && u.user.ID() < before.ID() && strings.HasPrefix(*nodeName.of(u.user), "read "+n.Op().String())
	})
}

// isComplement reports whether n is the first step of Log(1 - p), as in BinaryXent. Only a probability makes sense there.
func (h *history) isComplement(n *G.Node) bool {
	next := h.uses[n]
	return len(next) == 1 && (isUnary(n, "neg") && isUnary(next[0].user, "log1p") || isFromOne(n) && isUnary(next[0].user, "ln"))
}

func isFromOne(n *G.Node) bool { return isBinary(n, "-") && isOne(operands(n)[0]) }

// isDifferentiatedBase reports whether Grad has taken the logarithm of the use's operand, or of a product with it.
func (h *history) isDifferentiatedBase(u use) bool {
	isBase := func(u use) bool { return isBinary(u.user, "^") && u.operand == 0 && u.user.Deriv() != nil }
	return isBase(u) || isBinary(u.user, "⊙") && slices.ContainsFunc(h.uses[u.user], isBase)
}

// suitsLog reports whether a use is one that log-probabilities are put to: they are read, or weighted or picked for a loss.
func (h *history) suitsLog(u use) bool {
	n, kind := u.user, kindOf(u.user)
	return isStatement(n) || isBinary(n, "⊙") || isUnary(n, "exp") || kind == "byIndicesOp" || kind == "ctcLossOp" ||
		(isUnary(n, "neg") || isBinary(n, "-") || kind == "reshapeOp" || kind == "sliceOp") && slices.ContainsFunc(h.uses[n], h.suitsLog)
}

// mixesBoth reports whether the uses of a log-softmax make sense only if some are of
// the probabilities: it meets itself, as in p·log p, is taken from 1, or is read twice.
func mixesBoth(uses []use) bool {
	reads := 0
	for i, u := range uses {
		if kindOf(u.user) == "readOp" {
			reads++
		}
		if reads > 1 || i > 0 && uses[i-1].user == u.user || len(uses) > 1 && isFromOne(u.user) {
			return true
		}
	}
	return false
}
