- name: Reload k3s-shutdownd
  ansible.builtin.systemd:
    name: k3s-shutdownd
    state: reloaded
  when: k3s_shutdownd_program.stat.exists
