package tests

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"
	"testing"
)

var (
	codeBlock    = regexp.MustCompile("(?ms)^```.*?^```")
	markdownLink = regexp.MustCompile(`\]\(([^)#\s]*)(?:#([^)\s]+))?\)`)
	heading      = regexp.MustCompile(`(?m)^#+ (.+)$`)
	notInAnchor  = regexp.MustCompile(`[^\pL\pN _-]`)
)

// prose is a page without its code blocks.
func prose(t *testing.T, root fs.FS, page string) string {
	text, err := fs.ReadFile(root, page)
	check(t, err)
	return codeBlock.ReplaceAllString(string(text), "")
}

// anchors are those that GitHub gives to a page's headings.
func anchors(text string) (all []string) {
	for _, h := range heading.FindAllStringSubmatch(text, -1) {
		all = append(all, strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(h[1]), ""), " ", "-"))
	}
	return all
}

func TestDocLinksResolve(t *testing.T) {
	root, pages := os.DirFS(".."), []string{"README.md", "CHANGELOG.md"}
	check(t, fs.WalkDir(root, "docs", func(name string, _ fs.DirEntry, err error) error {
		if path.Ext(name) == ".md" {
			pages = append(pages, name)
		}
		return err
	}))
	linked := map[string]bool{"README.md": true}
	for _, page := range pages {
		for _, link := range markdownLink.FindAllStringSubmatch(prose(t, root, page), -1) {
			target, anchor := page, link[2]
			if strings.Contains(link[1], "://") {
				continue
			} else if link[1] != "" {
				target = path.Join(path.Dir(page), link[1])
				linked[target] = true
			}
			if _, err := fs.Stat(root, target); err != nil {
				t.Errorf("%s links to %s: %v", page, link[1], err)
			} else if anchor != "" && !slices.Contains(anchors(prose(t, root, target)), anchor) {
				t.Errorf("%s links to #%s, which is no heading of %s", page, anchor, target)
			}
		}
	}
	for _, page := range pages {
		if !linked[page] {
			t.Errorf("no page links to %s", page)
		}
	}
}
