package agent

import (
	"bytes"
	"io"
	"strconv"
	"strings"

	"github.com/moby/sys/user"

	"github.com/paddock-rl/paddock/internal/guest"
)

// account is a user as Docker would resolve it.
type account struct {
	name, home string
	uid, gid   int
	groups     []uint32
}

// lookUpUser resolves name, uid, name:group or uid:gid. Root and numbers need no entry in any file.
func lookUpUser(spec string) (account, error) {
	numeric := spec
	if name, group, _ := strings.Cut(spec, ":"); name == "root" {
		numeric = "0"
		if group == "root" {
			numeric = "0:0"
		} else if group != "" {
			numeric = "0:" + group
		}
	}
	passwd := readAccounts("/etc/passwd")
	found, err := user.GetExecUser(numeric, &user.ExecUser{Home: "/"}, bytes.NewReader(passwd), bytes.NewReader(readAccounts("/etc/group")))
	if err != nil {
		return account{}, refuse(guest.KindInvalid, "user %q: %v", spec, err)
	}
	who := account{name: strconv.Itoa(found.Uid), home: found.Home, uid: found.Uid, gid: found.Gid}
	who.groups = []uint32{uint32(found.Gid)}
	for _, gid := range found.Sgids {
		if gid != found.Gid {
			who.groups = append(who.groups, uint32(gid))
		}
	}
	name, _, _ := strings.Cut(spec, ":")
	entries, _ := user.ParsePasswdFilter(bytes.NewReader(passwd), func(u user.User) bool { return u.Uid == who.uid })
	for i, entry := range entries {
		if i == 0 || entry.Name == name {
			who.name = entry.Name
		}
	}
	if len(entries) == 0 && who.uid == 0 {
		who.name, who.home = "root", "/root"
	}
	return who, nil
}

// readAccounts returns nothing for a file that the guest has removed or replaced with a trap.
func readAccounts(path string) []byte {
	f, info, err := openRegular(path)
	if err != nil {
		return nil
	}
	defer f.Close()
	data := make([]byte, min(info.Size, 4<<20))
	n, _ := io.ReadFull(f, data)
	return data[:n]
}
